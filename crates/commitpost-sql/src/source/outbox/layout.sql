-- name: columns postgres
SELECT format('%I.%I', n.nspname, c.relname), c.relname,
       a.attname, format_type(a.atttypid, NULL), a.attnotnull, a.atttypmod
FROM pg_catalog.pg_class c
JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
JOIN pg_catalog.pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
WHERE c.oid = to_regclass($1) ORDER BY a.attnum;

-- name: columns sqlite
SELECT '"' || replace(t.name, '"', '""') || '"', t.name, c.name, lower(c.type), c."notnull", -1
FROM sqlite_master t, pragma_table_info(t.name) c
WHERE t.type = 'table' AND t.name = $1 COLLATE NOCASE ORDER BY c.cid;

-- name: columns mysql
SELECT concat('`', replace(table_schema, '`', '``'), '`.`', replace(table_name, '`', '``'), '`'),
       table_name, column_name,
       concat(lower(data_type), IF(column_type LIKE '%int%unsigned%' AND data_type LIKE '%int', ' unsigned', '')),
       is_nullable = 'NO',
       CAST(CASE data_type WHEN 'decimal' THEN (numeric_precision << 16 | numeric_scale) + 4
                           WHEN 'bit' THEN numeric_precision ELSE coalesce(datetime_precision, 0) END AS SIGNED)
FROM information_schema.columns
WHERE table_schema = coalesce($2, database()) AND table_name = $1 ORDER BY ordinal_position;

-- name: reuses_ids postgres
SELECT false AND $1 = '';

-- name: reuses_ids sqlite
SELECT sql NOT LIKE '%AUTOINCREMENT%' FROM sqlite_master WHERE type = 'table' AND name = $1;

-- name: reuses_ids mysql
SELECT 0;

-- name: id_index mysql
SELECT index_name FROM information_schema.statistics
WHERE table_schema = coalesce($2, database()) AND table_name = $1 AND column_name = $3
  AND seq_in_index = 1 AND index_type = 'BTREE'
ORDER BY non_unique LIMIT 1;
