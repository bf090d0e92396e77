-- name: lock postgres
SELECT pg_advisory_xact_lock(hashtext('commitpost init'));

-- name: lock sqlite
SELECT 1;

-- name: installed postgres
SELECT count(*) FROM pg_catalog.pg_tables WHERE schemaname = 'commitpost' AND tablename = 'migrations';

-- name: installed sqlite
SELECT count(*) FROM sqlite_master WHERE name = 'commitpost_migrations';

-- name: format
SELECT coalesce(max(version), 0) FROM commitpost.migrations;

-- name: source
SELECT source FROM commitpost.identity;
