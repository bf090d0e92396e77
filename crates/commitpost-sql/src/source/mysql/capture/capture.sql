-- name: table
SELECT table_schema, table_name, table_type, CAST(coalesce(table_rows, 0) AS SIGNED)
FROM information_schema.tables WHERE table_schema = $1 AND table_name = $2;

-- name: columns
SELECT column_name, lower(data_type), column_type, is_nullable = 'NO', character_set_name,
       column_default, extra, collation_name, privileges LIKE '%select%'
FROM information_schema.columns WHERE table_schema = $1 AND table_name = $2 ORDER BY ordinal_position;

-- name: key
SELECT column_name FROM information_schema.statistics
WHERE table_schema = $1 AND table_name = $2 AND index_name = 'PRIMARY' ORDER BY seq_in_index;

-- name: cascades
SELECT constraint_name FROM information_schema.referential_constraints
WHERE constraint_schema = $1 AND table_name = $2
  AND (delete_rule IN ('CASCADE', 'SET NULL') OR update_rule IN ('CASCADE', 'SET NULL'));

-- name: database
SELECT database();
