-- Words in angle brackets are filled in from the table's layout.

-- The subqueries hide the list and the limit from the planner. It then hashes the one, and for the
-- other prefers an index that starts fast, even when its statistics predate the backlog.
-- name: scan postgres
SELECT <columns> FROM <table>
WHERE <pending> AND (<id> NOT IN (SELECT unnest(<first list>))) IS NOT FALSE
  AND (cardinality($2::int[]) = 32 OR <bucket> = ANY($2::int[]))
  AND (cardinality($3::text[]) = 0 OR (<label> <> ALL($3::text[])) IS NOT FALSE)
ORDER BY <order> LIMIT (SELECT $4::int);

-- name: scan sqlite
SELECT <columns> FROM <table>
WHERE <pending> AND (<id> IN <first list>) IS NOT TRUE
  AND ($2 = '[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31]'
       OR <bucket> {in $2})
  AND ($3 = '[]' OR (<label> {in $3}) IS NOT TRUE)
ORDER BY <order> LIMIT $4;

-- name: scan mysql
SELECT <columns> FROM <table> <pending index>
WHERE <pending> AND (<id> {in $1}) IS NOT TRUE
  AND (json_length($2) = 32 OR <bucket> {in $2})
  AND (json_length($3) = 0 OR (CAST(<label> AS BINARY) {in $3}) IS NOT TRUE)
ORDER BY <order> LIMIT $4;

-- name: vouch postgres
UPDATE commitpost.relays SET expires_at = greatest(expires_at, {now})
WHERE scope = $1 AND owner = $2 AND <fenced>
  AND CASE current_setting('synchronous_commit')
      WHEN 'off' THEN set_config('synchronous_commit', 'on', true) = 'on' ELSE true END;

-- A write that changes no byte would not be synced.
-- name: vouch sqlite
UPDATE commitpost.relays SET expires_at = (expires_at | 1) - (expires_at & 1)
WHERE scope = $1 AND owner = $2 AND <fenced>;

-- name: vouch mysql
-- No session can make its commits asynchronous here, so only the fence is checked.
UPDATE commitpost.relays SET expires_at = expires_at WHERE scope = $1 AND owner = $2 AND <fenced>;

-- A mark that a crash erases means only a duplicate, so it need not wait for the disk.
-- name: settle postgres
<change> WHERE <id> = ANY(<fifth list>) AND <fenced>
  AND (SELECT set_config('synchronous_commit', 'off', true)) = 'off';

-- name: settle sqlite
<change> WHERE <id> IN <fifth list> AND <fenced>;

-- name: settle mysql
<change> WHERE <id> {in $5} AND <fenced>;

-- name: among postgres
<id> = ANY(<first list>);

-- name: among sqlite
<id> IN <first list>;

-- name: among mysql
<id> {in $1};

-- name: still_pending
SELECT 1 FROM <table> WHERE <among> AND <pending>;

-- name: fenced
(SELECT count(*) FROM commitpost.leases WHERE scope = $1 AND owner = $2 AND fence = $3) = $4;

-- Many types that can be sorted have no max().
-- name: ceiling postgres
SELECT <ceiling> FROM <table> WHERE <order column> IS NOT NULL ORDER BY <order column> DESC LIMIT 1;

-- name: ceiling
SELECT <ceiling> FROM <table>;

-- name: first_pending
SELECT coalesce(<first order> <= <given ceiling>, true) FROM <table> WHERE <pending> ORDER BY <first order> LIMIT (SELECT 1);

-- name: first_pending mysql
SELECT coalesce(<first order> <= $1, true) FROM <table> <pending index>
WHERE <pending> ORDER BY <first order> LIMIT 1;

-- name: oldest
SELECT <time>, {now} FROM <table> WHERE <pending> ORDER BY <first order> LIMIT (SELECT 1);

-- name: oldest mysql
SELECT <time>, {now} FROM <table> <pending index> WHERE <pending> ORDER BY <first order> LIMIT 1;

-- name: backlog
SELECT count(*) FROM <table> WHERE <pending>;
