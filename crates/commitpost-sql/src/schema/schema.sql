-- name: server postgres
SELECT current_setting('server_version');

-- name: server mysql
SELECT version();

-- name: lock postgres
SELECT pg_advisory_xact_lock(hashtext('commitpost init'));

-- name: lock sqlite
SELECT 1;

-- name: lock mysql
SELECT get_lock('commitpost init', 3600);

-- name: is_locked mysql
SELECT is_used_lock('commitpost init') IS NOT NULL;

-- What a superuser makes must belong to the owner of the rest, as whom the triggers run.
-- name: prepare postgres
SET LOCAL lock_timeout = '1s';
SELECT set_config('role', pg_get_userbyid(c.relowner), true)
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE n.nspname = 'commitpost' AND c.relname IN ('outbox', 'aggregates', 'migrations')
  AND has_schema_privilege(c.relowner, n.oid, 'CREATE')
  AND current_setting('is_superuser') = 'on'
ORDER BY c.relname DESC LIMIT 1;

-- name: prepare mysql
SET lock_wait_timeout = 1;

-- name: prepare sqlite
SELECT 1;

-- name: source
SELECT source FROM commitpost.identity;
