-- Each row is: kind, table, name, definition, state, and for a column its default.
-- A column's definition is its type, and its state says whether it is `required`.

-- name: catalog postgres
WITH ours AS (
    SELECT c.* FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
    WHERE n.nspname = 'commitpost'),
indexes AS (
    SELECT t.relname AS of_table, c.relname, i.* FROM pg_catalog.pg_index i
    JOIN ours t ON t.oid = i.indrelid JOIN ours c ON c.oid = i.indexrelid)
SELECT 'table', relname::text, '', '', concat_ws(' ',
           CASE WHEN relpersistence = 'u' THEN 'unlogged' END,
           CASE WHEN NOT has_table_privilege(oid, 'SELECT') OR row_security_active(oid)
                THEN 'unreadable' END), ''
FROM ours WHERE relkind IN ('r', 'p')
UNION ALL
SELECT 'column', t.relname::text, a.attname::text, format_type(a.atttypid, a.atttypmod),
       CASE WHEN a.attnotnull THEN 'required' END,
       CASE WHEN a.attidentity <> '' THEN 'automatic' ELSE pg_get_expr(d.adbin, d.adrelid) END
FROM ours t JOIN pg_catalog.pg_attribute a ON a.attrelid = t.oid AND a.attnum > 0 AND NOT a.attisdropped
LEFT JOIN pg_catalog.pg_attrdef d ON d.adrelid = t.oid AND d.adnum = a.attnum
WHERE t.relkind IN ('r', 'p')
UNION ALL
SELECT 'key', of_table::text,
       (SELECT string_agg(a.attname, ', ' ORDER BY k.place)
        FROM unnest(indkey::int2[]) WITH ORDINALITY k (number, place)
        LEFT JOIN pg_catalog.pg_attribute a ON a.attrelid = indrelid AND a.attnum = k.number
        WHERE k.place <= indnkeyatts), '', '', ''
FROM indexes WHERE indisunique AND indimmediate AND indisvalid AND indpred IS NULL AND indexprs IS NULL
UNION ALL
SELECT 'index', of_table::text, relname::text,
       regexp_replace(replace(pg_get_indexdef(indexrelid), ' ON ONLY ', ' ON '), ' WITH [(][^)]*[)]', ''),
       CASE WHEN NOT indisvalid THEN 'disabled' END, ''
FROM indexes
UNION ALL
SELECT 'sequence', t.relname::text, c.relname::text, '', concat_ws(' ',
           CASE WHEN c.relpersistence = 'u' THEN 'unlogged' END,
           CASE WHEN (seqincrement, seqcache, seqcycle, seqmax) <> (1, 1, false, 9223372036854775807)
                THEN 'altered' END,
           CASE WHEN NOT has_sequence_privilege(s.seqrelid, 'SELECT') THEN 'unreadable' END,
           CASE WHEN NOT has_sequence_privilege('public', s.seqrelid, 'SELECT') THEN 'private' END), ''
FROM ours c JOIN pg_catalog.pg_sequence s ON s.seqrelid = c.oid
LEFT JOIN pg_catalog.pg_depend d
    ON d.classid = 'pg_catalog.pg_class'::regclass AND d.objid = c.oid AND d.deptype IN ('a', 'i')
LEFT JOIN ours t ON t.oid = d.refobjid
UNION ALL
SELECT 'function', '', p.proname::text, concat_ws(' ', 'LANGUAGE', l.lanname,
           CASE p.provolatile WHEN 's' THEN 'STABLE' WHEN 'i' THEN 'IMMUTABLE' END,
           CASE WHEN p.proisstrict THEN 'STRICT' END, CASE WHEN p.prosecdef THEN 'SECURITY DEFINER' END,
           -- Linters advise a search_path for every SECURITY DEFINER function. This one works under any.
           CASE WHEN NOT (p.proname = 'outbox_stamp' AND p.prosrc ~ 'revision_'
                          AND cardinality(p.proconfig) = 1 AND p.proconfig[1] ~ '^search_path=')
                THEN 'SET ' || array_to_string(p.proconfig, ' SET ') END,
           'AS $body$', p.prosrc, '$body$'),
       CASE WHEN p.prosecdef AND EXISTS (
           SELECT FROM ours WHERE relname = 'aggregates' AND NOT has_table_privilege(p.proowner, oid, 'UPDATE'))
           THEN 'powerless' END, ''
FROM pg_catalog.pg_proc p JOIN pg_catalog.pg_language l ON l.oid = p.prolang
WHERE p.pronamespace = (SELECT oid FROM pg_catalog.pg_namespace WHERE nspname = 'commitpost')
UNION ALL
-- A trigger keeps no comment, so it bears its function's mark.
SELECT 'trigger', t.relname::text, g.tgname::text,
       concat(pg_get_triggerdef(g.oid), ' /* ', substring(p.prosrc FROM 'revision_[0-9]+'), ' */'),
       CASE WHEN g.tgenabled NOT IN ('O', 'A') THEN 'disabled' END, ''
FROM ours t JOIN pg_catalog.pg_trigger g ON g.tgrelid = t.oid AND NOT g.tgisinternal
JOIN pg_catalog.pg_proc p ON p.oid = g.tgfoid;

-- name: catalog mysql
SELECT 'table', CAST(table_name AS CHAR), '', '', IF(engine = 'InnoDB', '', 'unlogged'), ''
FROM information_schema.tables
WHERE table_schema = database() AND table_name LIKE 'commitpost\_%' AND table_type <> 'VIEW'
UNION ALL
SELECT 'column', CAST(table_name AS CHAR), CAST(lower(column_name) AS CHAR),
       concat_ws(' character set ', CAST(column_type AS CHAR), CAST(character_set_name AS CHAR)),
       IF(is_nullable = 'NO', 'required', ''),
       IF(extra LIKE '%auto_increment%' OR extra LIKE '%STORED%', 'automatic', CAST(column_default AS CHAR))
FROM information_schema.columns WHERE table_schema = database() AND table_name LIKE 'commitpost\_%'
UNION ALL
SELECT 'index', CAST(table_name AS CHAR), CAST(lower(index_name) AS CHAR),
       CAST(concat(IF(max(non_unique) = 0, 'UNIQUE ON ', 'ON '),
                   group_concat(concat_ws(' ', column_name, sub_part) ORDER BY seq_in_index)) AS CHAR),
       IF(max(/*!80000 is_visible = 'NO' */ /*M! ignored = 'YES' */), 'disabled', ''), ''
FROM information_schema.statistics WHERE table_schema = database() AND table_name LIKE 'commitpost\_%'
GROUP BY table_name, index_name
UNION ALL
SELECT 'trigger', CAST(event_object_table AS CHAR), CAST(trigger_name AS CHAR),
       concat_ws(' ', 'CREATE TRIGGER', CAST(trigger_name AS CHAR), CAST(action_timing AS CHAR),
                 CAST(event_manipulation AS CHAR), 'ON', CAST(event_object_table AS CHAR),
                 'FOR EACH ROW', CAST(action_statement AS CHAR)),
       IF(CAST(definer AS BINARY) = CAST(current_user() AS BINARY), '', 'foreign'), ''
FROM information_schema.triggers
WHERE event_object_schema = database() AND event_object_table LIKE 'commitpost\_%' AND action_statement <> '';

-- name: catalog sqlite
WITH ours AS MATERIALIZED (SELECT * FROM sqlite_master WHERE tbl_name GLOB 'commitpost_*'),
tables AS MATERIALIZED (SELECT * FROM ours WHERE type = 'table')
SELECT 'table', name, '', '', '', '' FROM tables
UNION ALL
SELECT 'column', t.name, c.name, c.type, iif(c."notnull" OR c.pk, 'required', ''),
       iif(c.pk AND t.sql LIKE '%AUTOINCREMENT%', 'automatic', c.dflt_value)
FROM tables t, pragma_table_info(t.name) c
UNION ALL
SELECT 'key', t.name, (SELECT group_concat(name, ', ')
                       FROM (SELECT name FROM pragma_table_info(t.name) WHERE pk ORDER BY pk)), '', '', ''
FROM tables t
UNION ALL
SELECT 'key', t.name, (SELECT group_concat(name, ', ')
                       FROM (SELECT name FROM pragma_index_info(i.name) ORDER BY seqno)), '', '', ''
FROM tables t, pragma_index_list(t.name) i WHERE i."unique" AND NOT i.partial
UNION ALL
SELECT type, tbl_name, name, sql, '', '' FROM ours WHERE type IN ('index', 'trigger');
