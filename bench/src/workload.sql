-- 256 bytes of JSON that carry their number.
CREATE FUNCTION payload(n bigint) RETURNS text LANGUAGE sql IMMUTABLE AS $$
  SELECT rpad('{"n": ' || n::text || ', "status": "confirmed", "note": "', 254, md5(n::text)) || '"}'
$$;

CREATE PROCEDURE fill_outbox(events int, keys int) LANGUAGE plpgsql AS $$
BEGIN
  FOR base IN 0 .. events - 1 BY 100 LOOP
    SET LOCAL synchronous_commit = off;
    INSERT INTO commitpost.outbox (aggregate_type, aggregate_id, event_type, payload)
    SELECT 'order', (n % keys)::text, 'OrderConfirmed', payload(n)::json
    FROM generate_series(base, least(base + 100, events) - 1) n;
    COMMIT;
  END LOOP;
END $$;

-- The outbox of the tutorials, with the partial index that they tend to forget.
CREATE TABLE textbook (
  id        bigserial PRIMARY KEY,
  event_id  uuid NOT NULL DEFAULT gen_random_uuid(),
  aggregate text,
  payload   jsonb,
  published boolean NOT NULL DEFAULT false
);
CREATE INDEX ON textbook (id) WHERE NOT published;
