-- name: find
SELECT c.oid, n.nspname, c.relname, format('%I.%I', n.nspname, c.relname), current_database()
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = to_regclass($1);

-- name: table
WITH leaves AS (
    SELECT * FROM pg_catalog.pg_class
    WHERE relkind <> 'p' AND oid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid)) || $1::oid)
)
SELECT c.relkind::text, c.relreplident::text,
       (SELECT coalesce(sum(CASE WHEN reltuples > 0 THEN reltuples
                                 ELSE pg_stat_get_live_tuples(oid) END), 0)::bigint FROM leaves),
       NOT EXISTS (SELECT FROM leaves WHERE relreplident <> 'f'),
       has_table_privilege(c.oid, 'SELECT'),
       EXISTS (SELECT FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attgenerated = 'v' AND NOT attisdropped),
       (SELECT coalesce(json_agg(relid::oid::bigint), '[]') FROM pg_partition_ancestors(c.oid) WHERE relid <> c.oid),
       row_security_active(c.oid), quote_ident(current_user)
FROM pg_catalog.pg_class c WHERE c.oid = $1::oid;

-- The parts of a table on which PostgreSQL would refuse an update once they are published, or log
-- too little of it. $2 says whether the key is the primary key.
-- name: unidentified
SELECT string_agg(format('ALTER TABLE %s REPLICA IDENTITY FULL;', c.oid::regclass), ' ' ORDER BY c.oid)
FROM pg_catalog.pg_class c
WHERE c.oid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid) WHERE isleaf) || $1::oid)
  AND CASE c.relreplident WHEN 'f' THEN false WHEN 'd' THEN NOT $2::boolean WHEN 'n' THEN true
      ELSE NOT EXISTS (
          SELECT FROM pg_catalog.pg_index i, pg_catalog.pg_index own
          WHERE i.indrelid = c.oid AND i.indisreplident AND own.indrelid = $1::oid AND own.indisreplident
            AND own.indexrelid IN (i.indexrelid, pg_partition_root(i.indexrelid))) END;

-- The index that names a row: the replica identity's, the primary key, or another unique one.
-- name: key
SELECT k.names, i.indisprimary, i.indimmediate, quote_ident(c.relname)
FROM pg_catalog.pg_index i JOIN pg_catalog.pg_class c ON c.oid = i.indexrelid, LATERAL (
    SELECT json_agg(a.attname ORDER BY part.n) AS names,
           bool_and(a.attnotnull AND a.attgenerated = '') AS sound
    FROM unnest(i.indkey::smallint[]) WITH ORDINALITY part (attnum, n)
    JOIN pg_catalog.pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = part.attnum
    WHERE part.n <= i.indnkeyatts) k
WHERE i.indrelid = $1::oid AND i.indisunique AND i.indisvalid AND i.indpred IS NULL
  AND i.indexprs IS NULL AND k.sound
ORDER BY i.indisreplident DESC, i.indimmediate DESC, i.indisprimary DESC, i.indexrelid LIMIT 1;

-- ORDER BY finds a type's own ordering anywhere, but `>` finds it only on the search path. This adds
-- the schemas of the columns $2 for the transaction, and gives the grant if one would be passed over.
-- name: find_operators
SELECT set_config('search_path', concat_ws(', ', nullif(current_setting('search_path'), ''),
                                           string_agg(DISTINCT n::regnamespace::text, ', ')), true),
       min(format('GRANT USAGE ON SCHEMA %s TO %I', n::regnamespace, current_user))
           FILTER (WHERE NOT has_schema_privilege(n, 'USAGE'))
FROM pg_catalog.pg_index i CROSS JOIN unnest(i.indkey::smallint[], i.indclass::oid[]) part (attnum, class)
JOIN pg_catalog.pg_attribute a ON a.attrelid = i.indrelid AND a.attnum = part.attnum
JOIN pg_catalog.pg_opclass o ON o.oid = part.class, LATERAL (SELECT o.opcnamespace AS n) schemas
WHERE i.indrelid = $1::oid AND i.indisunique AND a.attname::text = ANY ($2::text[])
  AND n <> 'pg_catalog'::regnamespace;

-- The log has no generated columns, so a snapshot leaves them out too.
-- name: columns
SELECT a.attname, a.atttypid, a.atttypmod, a.attnotnull, pg_get_expr(d.adbin, d.adrelid),
       a.attgenerated <> '', a.attstorage <> 'p' AND a.atttypmod NOT BETWEEN 0 AND 500
           AND a.atttypid <> 'numeric'::regtype,
       has_column_privilege(a.attrelid, a.attnum, 'SELECT'), a.attcollation
FROM pg_catalog.pg_attribute a
LEFT JOIN pg_catalog.pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
WHERE a.attrelid = $1::oid AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum;

-- Follows each type through its domains and one array. A type that has since been dropped is text.
-- name: types
WITH RECURSIVE walk (n, depth, declared, type, modifier, is_array) AS (
    SELECT n, 0, format_type(type, modifier), type, modifier, false
    FROM unnest($1::oid[], $2::integer[]) WITH ORDINALITY given (type, modifier, n)
    UNION ALL
    SELECT n, depth + 1, declared, CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.typelem END,
           CASE WHEN modifier < 0 THEN t.typtypmod ELSE modifier END, is_array OR t.typtype <> 'd'
    FROM walk JOIN pg_catalog.pg_type t ON t.oid = type
    WHERE t.typtype = 'd' OR (NOT is_array AND t.typoutput = 'pg_catalog.array_out'::regproc)
)
SELECT DISTINCT ON (n) declared, type, coalesce(t.typname, 'text'), modifier, is_array,
       ascii(coalesce(t.typdelim::text, ',')),
       (SELECT coalesce(json_agg(enumlabel ORDER BY enumsortorder), '[]')
        FROM pg_catalog.pg_enum WHERE enumtypid = type)
FROM walk LEFT JOIN pg_catalog.pg_type t ON t.oid = type ORDER BY n, depth DESC;

-- The rows must come from the key's index.
-- name: session
SET idle_session_timeout = 0; SET lock_timeout = '1s';
SET enable_sort = off; SET jit = off; SET max_parallel_workers_per_gather = 0;

-- A table that was rewritten after a snapshot looks empty to it. The function reads today's catalog.
-- name: rewritten
SELECT EXISTS (
    SELECT FROM pg_catalog.pg_class
    WHERE oid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid)) || $1::oid)
      AND relfilenode <> pg_relation_filenode(oid));

-- name: backend
SELECT pg_backend_pid(), clock_timestamp();

-- name: is_blocking
SELECT EXISTS (SELECT FROM pg_catalog.pg_locks WHERE NOT granted AND $1::integer = ANY (pg_blocking_pids(pid)));

-- name: visibility
SELECT pg_snapshot_xmax(s)::text::bigint,
       (SELECT coalesce(json_agg(x::text::bigint), '[]') FROM pg_snapshot_xip(s) x)
FROM pg_current_snapshot() s;

-- The transactions in $1 that have not ended, and those that have written to the tables in $2.
-- name: writers
WITH locks AS MATERIALIZED (SELECT * FROM pg_catalog.pg_locks WHERE granted)
SELECT DISTINCT x.transactionid::text::bigint FROM locks x
WHERE x.locktype = 'transactionid' AND x.mode = 'ExclusiveLock'
  AND (x.transactionid = ANY ($1::xid[]) OR x.virtualtransaction IN (
      SELECT l.virtualtransaction FROM locks l
      WHERE l.mode = 'RowExclusiveLock'
        AND coalesce(pg_partition_root(l.relation)::oid, l.relation) IN (
            SELECT coalesce(pg_partition_root(t)::oid, t) FROM unnest($2::oid[]) t)));

-- name: watermark
SELECT pg_logical_emit_message(true, $1::text, $2::text)::text,
       set_config('synchronous_commit', 'local', true);

-- name: now
SELECT {now} / 1000;
