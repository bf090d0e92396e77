-- name: create
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
PRAGMA temp_store = FILE;
PRAGMA cache_size = -2000;
CREATE TABLE marks (
    aggregate_type, key, version, arrival, event_id, source, digest, time, topic, part, absence, excused, text
);
BEGIN;

-- name: add
INSERT INTO marks VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13);

-- name: sorted
SELECT * FROM marks ORDER BY aggregate_type, key, version DESC, arrival;
