-- Each yields the column that counts up, if there is one, and whether the server's own record of
-- the order of writing can be read.

-- name: clues postgres
SELECT (SELECT a.attname FROM pg_catalog.pg_attribute a
        LEFT JOIN pg_catalog.pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
        WHERE a.attrelid = c.oid AND NOT a.attisdropped
          AND a.atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype)
          AND (a.attidentity <> '' OR pg_get_expr(d.adbin, d.adrelid) LIKE 'nextval(%')
        ORDER BY a.attnum LIMIT 1),
       c.relkind IN ('r', 'p') AND has_table_privilege(c.oid, 'SELECT')
FROM pg_catalog.pg_class c WHERE c.oid = to_regclass($1);

-- name: clues sqlite
SELECT NULL, NOT wr FROM pragma_table_list WHERE '"' || replace(name, '"', '""') || '"' = $1;

-- name: clues mysql
SELECT min(column_name), 0 FROM information_schema.columns
WHERE table_schema = $2 AND table_name = $1 AND extra LIKE '%auto_increment%';
