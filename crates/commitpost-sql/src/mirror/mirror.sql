-- The table of that name in the same schema, or else on the search path. The last value says
-- whether it is the very table that the changes come from.
-- name: find postgres
SELECT format('%I.%I', n.nspname, c.relname),
       EXISTS (SELECT FROM pg_catalog.pg_publication_rel WHERE prrelid = c.oid)
       AND EXISTS (SELECT FROM pg_catalog.pg_replication_slots WHERE database = current_database())
FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = coalesce(to_regclass(format('%I.%I', $1::text, $2::text)), to_regclass(quote_ident($2::text)));

-- name: find mysql
SELECT concat('`', replace(table_schema, '`', '``'), '`.`', replace(table_name, '`', '``'), '`'),
       table_schema = $1
FROM information_schema.tables
WHERE table_schema = database() AND CAST(table_name AS BINARY) IN (concat($1, '.', $2), $2)
ORDER BY length(table_name) DESC LIMIT 1;

-- One that minds case and the spaces at a value's end.
-- name: exact_collation mysql
SELECT IF(version() LIKE '%MariaDB%', 'utf8mb4_nopad_bin', 'utf8mb4_0900_bin');

-- name: find sqlite
SELECT '"' || replace(name, '"', '""') || '"', false FROM sqlite_schema
WHERE type = 'table' AND name COLLATE NOCASE IN ($1 || '.' || $2, $2) ORDER BY length(name) DESC LIMIT 1;

-- Name, place in the primary key or 0, and whether it is: an array, binary, required, computed,
-- closed to updates, text that may equal another spelling.
-- name: columns postgres
SELECT a.attname,
       coalesce((SELECT array_position(conkey, a.attnum) FROM pg_catalog.pg_constraint
                 WHERE conrelid = a.attrelid AND contype = 'p'), 0),
       t.typcategory = 'A', false, a.attnotnull AND NOT a.atthasdef AND a.attidentity = '',
       a.attgenerated <> '', a.attidentity = 'a',
       t.typoutput::text LIKE '%citextout' OR t.typcategory = 'S' AND EXISTS (
           SELECT FROM pg_catalog.pg_collation WHERE oid = a.attcollation AND NOT collisdeterministic)
FROM pg_catalog.pg_attribute a JOIN pg_catalog.pg_type t ON t.oid = a.atttypid
WHERE a.attrelid = to_regclass($1) AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum;

-- name: columns mysql
-- Its type comes last.
SELECT c.column_name,
       CAST(coalesce((SELECT min(k.seq_in_index) FROM information_schema.statistics k
                      WHERE k.table_schema = database() AND k.table_name = $1
                        AND k.index_name = 'PRIMARY' AND k.column_name = c.column_name), 0) AS SIGNED),
       0, c.character_set_name IS NULL AND c.data_type <> 'json',
       c.is_nullable = 'NO' AND c.column_default IS NULL AND c.extra NOT LIKE '%auto_increment%',
       c.extra LIKE '%VIRTUAL GENERATED%' OR c.extra LIKE '%STORED GENERATED%', 0,
       c.data_type LIKE '%char' OR c.data_type LIKE '%text', lower(c.data_type)
FROM information_schema.columns c
WHERE c.table_schema = database() AND c.table_name = $1 ORDER BY c.ordinal_position;

-- name: columns sqlite
SELECT name, pk, false, type LIKE '%blob%' OR type LIKE 'bytea', "notnull" AND dflt_value IS NULL,
       hidden <> 0, false, type LIKE '%char%' OR type LIKE '%text%'
FROM pragma_table_xinfo(replace(substr($1, 2, length($1) - 2), '""', '"'));
