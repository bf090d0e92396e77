-- Each of these three needs a right and changes no row. {table} is filled in.

-- name: insert
INSERT INTO {table} (retention) SELECT retention FROM {table} WHERE 1 = 0;

-- name: insert mysql
INSERT IGNORE INTO {table} (retention) SELECT retention FROM {table} WHERE 1 = 0;

-- name: update
UPDATE {table} SET retention = retention WHERE 1 = 0;

-- name: delete
DELETE FROM {table} WHERE 1 = 0;

-- name: can_roll_back postgres
SELECT relkind <> 'f' FROM pg_catalog.pg_class WHERE oid = to_regclass($1);

-- name: can_roll_back sqlite
SELECT $1 IS NOT NULL;

-- name: can_roll_back mysql
SELECT count(*) FROM information_schema.tables
WHERE table_schema = $2 AND table_name = $1 AND engine = 'InnoDB';
