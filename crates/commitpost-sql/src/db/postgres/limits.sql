SET statement_timeout = 0;
SET lock_timeout = 0;
SET client_min_messages = error;
SET idle_in_transaction_session_timeout = 0;
SELECT set_config(name, '0', false)
FROM (VALUES ('idle_session_timeout'), ('transaction_timeout')) newer (name)
WHERE current_setting(name, true) IS NOT NULL;
