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

-- name: reuses_ids postgres
SELECT false AND $1 = '';

-- name: reuses_ids sqlite
SELECT sql NOT LIKE '%AUTOINCREMENT%' FROM sqlite_master WHERE type = 'table' AND name = $1;
