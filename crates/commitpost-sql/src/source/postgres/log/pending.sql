-- Whether the slot has no insert, update, delete or truncate to give, in fewer than $3 messages.
-- name: is_empty
SELECT count(*) < $3::integer AND count(*) FILTER (WHERE chr(get_byte(data, 0)) IN ('I', 'U', 'D', 'T')) = 0
FROM pg_logical_slot_peek_binary_changes($1::name, NULL, $3::integer, 'proto_version', '1',
                                         'publication_names', $2::text);
