-- $1 is the consumer throughout.

-- name: parked
SELECT fingerprint, state, id, coalesce(error, '') FROM commitpost.inbox_parked
WHERE consumer = $1 AND fingerprint {in $2};

-- name: applied
SELECT event_id, source, stamp FROM commitpost.inbox_ids WHERE consumer = $1 AND event_id {in $2};

-- name: versions
SELECT aggregate_type, aggregate_id, version FROM commitpost.inbox_aggregates
WHERE consumer = $1 AND aggregate_type {in $2} AND aggregate_id {in $3};

-- name: horizon
SELECT stamp FROM commitpost.inbox_horizons WHERE consumer = $1;

-- name: ids_after
SELECT event_id FROM commitpost.inbox_ids WHERE consumer = $1 AND source = $2 AND event_id > $3
ORDER BY event_id LIMIT 1000;

-- name: ids_after postgres
SELECT event_id FROM commitpost.inbox_ids WHERE consumer = $1 AND source = $2 AND event_id > $3
ORDER BY event_id LIMIT (SELECT 1000);

-- name: search
SELECT event, payload FROM commitpost.inbox_parked
WHERE consumer = $1 AND state <> 'discarded' AND (event_id = $2 OR aggregate_id = $3 OR event_type = $4)
ORDER BY id DESC LIMIT $5;

-- name: traces
SELECT EXISTS (SELECT 1 FROM commitpost.inbox_ids WHERE consumer = $1),
       EXISTS (SELECT 1 FROM commitpost.inbox_aggregates WHERE consumer = $1),
       EXISTS (SELECT 1 FROM commitpost.inbox_parked WHERE consumer = $1);

-- name: is_fed_locally
SELECT EXISTS (SELECT 1 FROM commitpost.inbox_ids i JOIN commitpost.identity own ON own.source = i.source
               WHERE i.consumer = $1)
    OR EXISTS (SELECT 1 FROM commitpost.inbox_aggregates i JOIN commitpost.aggregates own
                 ON own.aggregate_type = i.aggregate_type AND own.aggregate_id = i.aggregate_id
               WHERE i.consumer = $1);

-- name: forget
DELETE FROM commitpost.inbox_{table} WHERE consumer = $1;
