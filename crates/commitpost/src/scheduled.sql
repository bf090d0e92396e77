-- $2 is in milliseconds. It counts from now if $1 is 1, and otherwise from 1970.
-- name: schedule postgres
INSERT INTO commitpost.scheduled (due_at, name, aggregate_type, aggregate_id, event_type, event_id,
                                  schema_version, tombstone, headers, payload, payload_bytes, content_type)
VALUES (CASE $1::bigint WHEN 1 THEN clock_timestamp() ELSE 'epoch' END + $2::bigint * interval '1 millisecond',
        $3::text, $4::text, $5::text, $6::text, $7::uuid,
        $8::integer, $9::integer::boolean, $10::json, $11::json, $12::bytea, $13::text);

-- In UTC, since a local time can stand for two instants.
-- name: schedule mysql
/*M! SET STATEMENT time_zone = '+00:00' FOR */ INSERT /*+ SET_VAR(time_zone = '+00:00') */
INTO commitpost.scheduled (due_at, name, aggregate_type, aggregate_id, event_type, event_id,
                           schema_version, tombstone, headers, payload, payload_bytes, content_type)
VALUES (IF($1, utc_timestamp(6), TIMESTAMP '1970-01-01 00:00:00') + INTERVAL CAST($2 AS SIGNED) * 1000 MICROSECOND,
        $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13);

-- name: schedule sqlite
INSERT INTO commitpost.scheduled (due_at, name, aggregate_type, aggregate_id, event_type, event_id,
                                  schema_version, tombstone, headers, payload, payload_bytes, content_type)
VALUES (strftime('%Y-%m-%dT%H:%M:%fZ', iif($1, julianday('now'), 2440587.5) + $2 / 86400000.0),
        $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13);

-- name: cancel mysql
{delete} FROM commitpost.scheduled WHERE name = $1;

-- name: cancel
DELETE FROM commitpost.scheduled WHERE name = $1;
