-- What holds back vacuum here, the worst first: its kind, id, user, application and database, its age
-- in seconds and in transactions, and the oldest transaction that it can see. Everyone may read all of
-- these but the seconds. A session of another database counts only if it has written. Vacuum has no
-- user, and does not count. Of equals, a writer comes first, as it holds back those who came after it.
-- name: holders postgres
SELECT kind, id, who, application, database, seconds, age(horizon), horizon::text
FROM (
    SELECT CASE WHEN datname IS NULL THEN 'standby' ELSE 'session' END AS kind, pid::text AS id,
           usename::text AS who, application_name AS application, datname::text AS database,
           floor(extract(epoch FROM clock_timestamp() - xact_start))::bigint AS seconds,
           held.horizon, held.rank
    FROM pg_catalog.pg_stat_activity a,
         LATERAL (VALUES (backend_xid, 0), (backend_xmin, 1)) held (horizon, rank)
    WHERE pid <> pg_backend_pid() AND usename IS NOT NULL
      AND (held.rank = 0 OR datname IS NULL OR datname = current_database())
      AND pid NOT IN (SELECT pid FROM pg_catalog.pg_stat_progress_vacuum)
    UNION ALL
    SELECT 'prepared', quote_literal(gid), owner::text, '', database::text,
           floor(extract(epoch FROM clock_timestamp() - prepared))::bigint, transaction, 0
    FROM pg_catalog.pg_prepared_xacts
    UNION ALL
    SELECT CASE WHEN active THEN 'slot' ELSE 'unused slot' END, slot_name::text, '', '', '', NULL, xmin, 1
    FROM pg_catalog.pg_replication_slots
) holders
WHERE horizon IS NOT NULL
ORDER BY age(horizon) DESC, rank, seconds DESC NULLS LAST, id LIMIT 1;

-- Only a snapshot holds back purge, and under READ COMMITTED only a running statement has one. The
-- start is given in the system's time zone, whatever the session's.
-- name: holders mysql
SELECT 'thread', CAST(t.trx_mysql_thread_id AS CHAR), p.user, p.host, p.db,
       timestampdiff(SECOND, t.trx_started, convert_tz(utc_timestamp(), '+00:00', 'SYSTEM')) AS seconds,
       0, ''
FROM information_schema.innodb_trx t
LEFT JOIN information_schema.processlist p ON p.id = t.trx_mysql_thread_id
WHERE t.trx_mysql_thread_id NOT IN (0, connection_id())
  AND (t.trx_isolation_level IN ('REPEATABLE READ', 'SERIALIZABLE') OR t.trx_query IS NOT NULL)
ORDER BY seconds DESC LIMIT 1;

-- name: dead_rows postgres
SELECT coalesce(sum(pg_catalog.pg_stat_get_dead_tuples(relid)), 0)::bigint
FROM (SELECT to_regclass($1) UNION SELECT relid FROM pg_catalog.pg_partition_tree(to_regclass($1))) tables (relid);

-- name: unpurged mysql
SELECT CAST(count AS SIGNED) FROM information_schema.innodb_metrics WHERE name = 'trx_rseg_history_len';

-- Only MariaDB has it, and shows it to everyone.
-- name: unpurged_for_anyone mysql
SHOW GLOBAL STATUS LIKE 'Innodb_history_list_length';
