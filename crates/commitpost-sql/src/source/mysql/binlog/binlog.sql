-- name: settings
SHOW GLOBAL VARIABLES WHERE Variable_name IN (
    'version', 'server_id', 'server_uuid', 'log_bin', 'binlog_format', 'binlog_row_image',
    'binlog_row_metadata', 'binlog_row_value_options', 'binlog_order_commits', 'gtid_mode',
    'binlog_expire_logs_seconds', 'binlog_expire_logs_auto_purge', 'sync_binlog',
    'innodb_flush_log_at_trx_commit', 'max_allowed_packet', 'lower_case_table_names',
    'log_slave_updates');

-- name: charsets
SELECT id, character_set_name FROM information_schema.collations;

-- name: mariadb_charsets
SELECT id, character_set_name FROM information_schema.collation_character_set_applicability;

-- Our session must outlast a sink's outage, during which we do not read.
-- name: dump_session
SET @master_binlog_checksum = 'CRC32', @source_binlog_checksum = 'CRC32',
    @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000,
    @mariadb_slave_capability = 4, net_write_timeout = 31536000;

-- The count makes it a change, and so a transaction in the binlog, whatever the token.
-- name: watermark
INSERT INTO commitpost.watermarks (scope, token, writes) VALUES ($1, $2, 1)
ON DUPLICATE KEY UPDATE token = $2, writes = writes + 1;

-- name: forget_watermark
DELETE FROM commitpost.watermarks WHERE scope = $1;

-- name: before_file
SELECT binlog_gtid_pos($1, 4);
