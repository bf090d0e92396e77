-- Debezium's default outbox table.
CREATE TABLE outboxevent (
  id            uuid PRIMARY KEY,
  aggregatetype varchar(255) NOT NULL,
  aggregateid   varchar(255) NOT NULL,
  type          varchar(255) NOT NULL,
  payload       jsonb
);
CREATE PUBLICATION bench FOR TABLE outboxevent;

CREATE PROCEDURE fill_outboxevent(events int, together int) LANGUAGE plpgsql AS $$
BEGIN
  FOR lowest IN 0 .. events - 1 BY together LOOP
    SET LOCAL synchronous_commit = off;
    INSERT INTO outboxevent
    SELECT gen_random_uuid(), 'order', (n % 10000)::text, 'OrderConfirmed', payload(n)::jsonb
    FROM generate_series(lowest, least(lowest + together, events) - 1) n;
    COMMIT;
  END LOOP;
END $$;
