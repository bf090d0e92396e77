-- name: enqueued postgres
SELECT event_id::text, (SELECT source FROM commitpost.identity), event_type, aggregate_type,
       aggregate_id, aggregate_version, previous_version, to_json(created_at) #>> '{}',
       schema_version::bigint, tombstone::integer::bigint, headers::text, content_type,
       payload::text, payload_bytes
FROM commitpost.outbox ORDER BY id;

-- name: enqueued mysql
SELECT event_id, (SELECT source FROM commitpost.identity), event_type, aggregate_type,
       aggregate_id, aggregate_version, previous_version, concat(created_at, 'Z'),
       schema_version, tombstone, headers, content_type,
       payload, payload_bytes
FROM commitpost.outbox ORDER BY id;

-- name: enqueued
SELECT event_id, (SELECT source FROM commitpost.identity), event_type, aggregate_type,
       aggregate_id, aggregate_version, previous_version, created_at,
       schema_version, tombstone, headers, content_type,
       payload, payload_bytes
FROM commitpost.outbox ORDER BY id;

-- The same columns and the name. A version below 0 stands for none.
-- name: scheduled postgres
SELECT event_id::text, (SELECT source FROM commitpost.identity), event_type, aggregate_type,
       aggregate_id, -1::bigint, -1::bigint, to_json(due_at) #>> '{}',
       schema_version::bigint, tombstone::integer::bigint, headers::text, content_type,
       payload::text, payload_bytes, name
FROM commitpost.scheduled ORDER BY due_at, id;

-- name: scheduled mysql
SELECT event_id, (SELECT source FROM commitpost.identity), event_type, aggregate_type,
       aggregate_id, -1, -1,
       concat(TIMESTAMP '1970-01-01 00:00:00' + INTERVAL unix_timestamp(due_at) SECOND, 'Z'),
       schema_version, tombstone, headers, content_type,
       payload, payload_bytes, name
FROM commitpost.scheduled ORDER BY due_at, id;

-- name: scheduled
SELECT event_id, (SELECT source FROM commitpost.identity), event_type, aggregate_type,
       aggregate_id, -1, -1, strftime('%Y-%m-%dT%H:%M:%fZ', due_ms / 1000.0, 'unixepoch'),
       schema_version, tombstone, headers, content_type,
       payload, payload_bytes, name
FROM commitpost.scheduled ORDER BY due_ms, id;
