-- name: lock postgres
SELECT pg_advisory_xact_lock(hashtext('commitpost init'));

-- name: lock sqlite
SELECT 1;

-- name: lock mysql
SELECT get_lock('commitpost init', 3600);

-- name: installed postgres
SELECT count(*) FROM pg_catalog.pg_tables WHERE schemaname = 'commitpost' AND tablename = 'migrations';

-- name: installed sqlite
SELECT count(*) FROM sqlite_master WHERE name = 'commitpost_migrations';

-- name: installed mysql
SELECT count(*) FROM information_schema.tables
WHERE table_schema = database() AND table_name = 'commitpost_migrations';

-- name: format
SELECT coalesce(max(version), 0) FROM commitpost.migrations;

-- name: source
SELECT source FROM commitpost.identity;

-- name: unlock mysql
SELECT release_lock('commitpost init');

-- name: server postgres
SELECT current_setting('server_version');

-- name: server mysql
SELECT version();
