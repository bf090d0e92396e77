-- name: proofs
SELECT scope, CASE WHEN NOT restarted OR extract(epoch FROM first.created_at) * 1000000 > time THEN time END,
       restarted
FROM (SELECT scope, value FROM commitpost.state WHERE name = 'outbox.fence' OFFSET 0) s
CROSS JOIN json_to_record(value::json) fence (time bigint, first_id bigint, first uuid)
LEFT JOIN (SELECT id, event_id, created_at FROM commitpost.outbox ORDER BY id LIMIT 1) first ON true,
LATERAL (SELECT (first.id <= fence.first_id AND first.event_id <> fence.first) IS TRUE AS restarted) found;

-- name: proven_id
SELECT coalesce(min(id + 0) - 1, $1::bigint) FROM commitpost.outbox
WHERE id <= $1::bigint AND created_at > $2::timestamptz;
