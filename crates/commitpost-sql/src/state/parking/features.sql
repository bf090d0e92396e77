-- Counts the column for stored waits, the spool's tables that this user can read, and those that it can write.
-- name: features postgres
SELECT (SELECT count(*) FROM pg_catalog.pg_attribute
        WHERE attrelid = to_regclass('commitpost.parked') AND attname = 'retry_at'),
       count(*) FILTER (WHERE has_table_privilege(t, 'SELECT')),
       count(*) FILTER (WHERE has_table_privilege(t, 'SELECT') AND has_table_privilege(t, 'INSERT')
                          AND has_table_privilege(t, 'UPDATE') AND has_table_privilege(t, 'DELETE'))
FROM unnest(ARRAY[to_regclass('commitpost.spool'), to_regclass('commitpost.spool_parts')]::oid[]) t;

-- name: features mysql
SELECT count(CASE WHEN column_name = 'retry_at' THEN 1 END),
       count(CASE WHEN table_name <> 'commitpost.parked' AND privileges LIKE 'select%' THEN 1 END),
       count(CASE WHEN table_name <> 'commitpost.parked' AND privileges LIKE 'select,insert,update%' THEN 1 END)
FROM (
    SELECT table_name, column_name, privileges FROM information_schema.columns
    WHERE table_schema = database() AND table_name = 'commitpost.parked' AND column_name = 'retry_at'
    UNION ALL
    SELECT table_name, column_name, privileges FROM information_schema.columns
    WHERE table_schema = database() AND table_name = 'commitpost.spool' AND column_name = 'id'
    UNION ALL
    SELECT table_name, column_name, privileges FROM information_schema.columns
    WHERE table_schema = database() AND table_name = 'commitpost.spool_parts' AND column_name = 'id'
) seen;

-- name: features sqlite
SELECT (SELECT count(*) FROM pragma_table_info('commitpost.parked') WHERE name = 'retry_at'), count(*), count(*)
FROM sqlite_master WHERE type = 'table' AND name IN ('commitpost.spool', 'commitpost.spool_parts');
