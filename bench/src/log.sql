-- Debezium's default outbox table.
CREATE TABLE outboxevent (
  id            uuid PRIMARY KEY,
  aggregatetype varchar(255) NOT NULL,
  aggregateid   varchar(255) NOT NULL,
  type          varchar(255) NOT NULL,
  payload       jsonb
);
CREATE PUBLICATION bench FOR TABLE outboxevent;

-- One of 10,000 keys, of which number k is drawn in proportion to 1 / k. The first gets a tenth.
DO $$ BEGIN
  EXECUTE (
    SELECT format(
      'CREATE FUNCTION zipf() RETURNS int LANGUAGE sql RETURN width_bucket(random() * %s, %L::float8[])',
      max(bound), array_agg(bound ORDER BY bound))
    FROM (SELECT sum(1 / k::float8) OVER (ORDER BY k) bound FROM generate_series(1, 10000) k) bounds);
END $$;

-- The benchmark fills in the expression for the key of event number n.
CREATE PROCEDURE fill_outboxevent(events int, together int) LANGUAGE plpgsql AS $$
BEGIN
  PERFORM setseed(0);
  FOR lowest IN 0 .. events - 1 BY together LOOP
    SET LOCAL synchronous_commit = off;
    INSERT INTO outboxevent
    SELECT gen_random_uuid(), 'order', ({key})::text, 'OrderConfirmed', payload(n)::jsonb
    FROM generate_series(lowest, least(lowest + together, events) - 1) n;
    COMMIT;
  END LOOP;
END $$;
