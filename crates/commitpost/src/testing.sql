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
