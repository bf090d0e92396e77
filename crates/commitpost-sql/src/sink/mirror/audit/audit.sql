-- A row that is hidden would look absent.
-- name: source postgres
SET LOCAL row_security = off;

-- `ORDER BY` finds a type's own ordering anywhere, but `>` finds it only on the search path.
-- name: reading postgres
SET TRANSACTION READ ONLY; SET LOCAL jit = off;
SELECT set_config('search_path', concat_ws(', ', nullif(current_setting('search_path'), ''),
                                           string_agg(DISTINCT opcnamespace::regnamespace::text, ', ')), true)
FROM pg_catalog.pg_opclass WHERE opcnamespace <> 'pg_catalog'::regnamespace;

-- Of the texts `line`: how many there are, how many are not NULL, and the sum of 60 bits of each
-- one's hash. Both servers give the same for the same texts.
-- name: digest postgres
count(*), count(line),
coalesce(sum(('x' || left(encode(sha256(convert_to(line, 'UTF8')), 'hex'), 15))::bit(60)::bigint), 0)::text;

-- name: digest mysql
count(*), count(line),
CAST(coalesce(sum(CAST(conv(left(sha2(line, 256), 15), 16, 10) AS UNSIGNED)), 0) AS CHAR);

-- The inbox's versions of the subjects $3.
-- name: versions
SELECT aggregate_id, version FROM commitpost.inbox_aggregates
WHERE consumer = $1 AND aggregate_type = $2 AND aggregate_id {in $3};

-- Those of the subjects $3 that have an event parked in the inbox.
-- name: refused
SELECT aggregate_id FROM commitpost.inbox_parked
WHERE consumer = $1 AND state <> 'discarded' AND aggregate_type = $2 AND aggregate_id {in $3};

-- The same for the pipeline $1 and its sink $2.
-- name: held
SELECT DISTINCT aggregate_id FROM commitpost.parked
WHERE scope = $1 AND sink = $2 AND state IN ('dead', 'held', 'retry') AND aggregate_type = $3
  AND aggregate_id {in $4};
