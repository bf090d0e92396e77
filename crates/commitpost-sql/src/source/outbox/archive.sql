-- name: last_row
SELECT coalesce(max(id), 0) FROM commitpost.outbox;

-- name: last_marked
SELECT id FROM commitpost.outbox WHERE delivered_at IS NOT NULL ORDER BY id DESC LIMIT 1;

-- name: next_row
SELECT min(id) FROM commitpost.outbox WHERE id > $1;

-- name: page
SELECT {columns} FROM commitpost.outbox WHERE id > $1 AND id <= $2 {chosen} ORDER BY id LIMIT {limit};

-- The subquery keeps the planner on the index even when its statistics predate the rows.
-- name: page postgres
SELECT {columns} FROM commitpost.outbox WHERE id > $1 AND id <= $2 {chosen} ORDER BY id LIMIT (SELECT {limit});

-- name: latest
SELECT {columns} FROM commitpost.outbox WHERE id > $1 AND id <= $2 {chosen} ORDER BY id DESC LIMIT {limit};

-- name: count
SELECT count(*) FROM commitpost.outbox WHERE id > $1 AND id <= $2 {chosen};

-- The conditions that make up {chosen}. Each takes one parameter, $0.

-- name: ids
AND event_id {in $0};

-- name: key
AND aggregate_id = $0;

-- name: key postgres
AND aggregate_id COLLATE "POSIX" = $0;

-- name: aggregate_type
AND aggregate_type = $0;

-- name: event_type
AND event_type = $0;

-- name: since
AND created_at >= {time};

-- name: until
AND created_at < {time};

-- name: time
$0;

-- name: time postgres
($0::timestamp AT TIME ZONE 'UTC');

-- name: time sqlite
strftime('%Y-%m-%dT%H:%M:%fZ', $0);

-- name: versions
SELECT aggregate_id, version FROM commitpost.aggregates WHERE aggregate_type = $1 AND aggregate_id {in $2};

-- By type: the aggregates that lack some of their events, and those that lack their last.
-- name: shortfall
SELECT aggregate_type, count(CASE WHEN kept < given THEN 1 END), count(CASE WHEN newest < given THEN 1 END)
FROM (
    SELECT aggregate_type, max(given) AS given, sum(kept) AS kept, max(newest) AS newest
    FROM (
        SELECT aggregate_type, aggregate_id, version AS given, 0 AS kept, 0 AS newest FROM commitpost.aggregates
        UNION ALL
        SELECT aggregate_type, aggregate_id, 0, aggregate_version - previous_version, aggregate_version
        FROM commitpost.outbox
    ) parts GROUP BY aggregate_type, aggregate_id
) sums GROUP BY aggregate_type;
