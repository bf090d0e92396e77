-- name: table
SELECT table_type, lower(coalesce(engine, '')) FROM information_schema.tables
WHERE table_schema = $1 AND table_name = $2;

-- name: triggers
SELECT event_manipulation, action_statement FROM information_schema.triggers
WHERE event_object_schema = $1 AND event_object_table = $2;

-- name: view
SELECT view_definition FROM information_schema.views WHERE table_schema = $1 AND table_name = $2;

-- name: routines
SELECT routine_definition FROM information_schema.routines WHERE routine_schema = $1 AND routine_name = $2;

-- name: own_routines
SELECT count(*) FROM information_schema.routines WHERE routine_schema = database() AND routine_name = $1;

-- name: parse_call
PREPARE commitpost_call FROM 'SELECT {word}()';
DEALLOCATE PREPARE commitpost_call;

-- MariaDB hides a foreign key's rules from a user who only reads, and the key then counts.
-- name: cascading_parents
SELECT referenced_table_schema, referenced_table_name FROM information_schema.key_column_usage
WHERE table_schema = $1 AND table_name = $2 AND referenced_table_name IS NOT NULL
  AND constraint_name NOT IN (
      SELECT constraint_name FROM information_schema.referential_constraints
      WHERE constraint_schema = $1 AND table_name = $2
        AND delete_rule IN ('RESTRICT', 'NO ACTION') AND update_rule IN ('RESTRICT', 'NO ACTION'));
