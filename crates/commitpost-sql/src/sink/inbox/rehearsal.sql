-- The user and a place in $1, for each table in which row security keeps it from some rows for any command.
-- name: row_security postgres
SELECT quote_ident(current_user), n - 1 FROM unnest($1::text[]) WITH ORDINALITY given (wanted, n)
WHERE row_security_active(to_regclass(wanted)::oid) AND EXISTS (
    SELECT FROM unnest(ARRAY['r', 'a', 'w', 'd']) command
    WHERE (SELECT bool_or(p.polpermissive AND x.open) AND bool_and(p.polpermissive OR x.open)
           FROM pg_catalog.pg_policy p, LATERAL (
               SELECT coalesce(pg_get_expr(p.polqual, p.polrelid), 'true') = 'true'
                  AND coalesce(pg_get_expr(p.polwithcheck, p.polrelid), 'true') = 'true' AS open) x
           WHERE p.polrelid = to_regclass(wanted) AND p.polcmd::text IN (command, '*')
             AND EXISTS (SELECT FROM unnest(p.polroles) r
                         WHERE CASE WHEN r = 0 THEN true ELSE pg_has_role(r, 'USAGE') END)
          ) IS NOT TRUE);

-- The tables that this transaction's statements write to, where row security applies. With each:
-- whether any policy lets this user write, and the user.
-- name: guarded postgres
SELECT DISTINCT l.relation::regclass::text, EXISTS (
           SELECT FROM pg_catalog.pg_policy p, unnest(p.polroles) r
           WHERE p.polrelid = l.relation AND p.polpermissive AND p.polcmd <> 'r'
             AND CASE WHEN r = 0 THEN true ELSE pg_has_role(r, 'USAGE') END),
       quote_ident(current_user)
FROM pg_catalog.pg_locks l
WHERE l.pid = pg_backend_pid() AND l.locktype = 'relation' AND l.mode = 'RowExclusiveLock'
  AND row_security_active(l.relation);

-- name: may_draw postgres
SELECT has_sequence_privilege($1::text, 'USAGE, UPDATE');

-- name: may_call postgres
SELECT coalesce(bool_or(has_function_privilege(p.oid, 'EXECUTE')), true)
FROM pg_catalog.pg_proc p, parse_ident($1::text) name
WHERE p.prokind = 'p' AND p.proname::text = name[cardinality(name)]
  AND (cardinality(name) = 1 OR p.pronamespace = to_regnamespace(quote_ident(name[1])));

-- A user sees only the routines that it has a privilege on.
-- name: may_call mysql
SELECT count(*) FROM information_schema.routines
WHERE routine_type = 'PROCEDURE' AND routine_name = $1 AND routine_schema = coalesce($2, database());

-- What an inbox does only now and then, and so a trial event does not show.
-- name: prune_ids
DELETE FROM commitpost.inbox_ids WHERE consumer IS NULL;

-- name: prune_aggregates
DELETE FROM commitpost.inbox_aggregates WHERE consumer IS NULL;

-- name: add_horizon
INSERT INTO commitpost.inbox_horizons (consumer, stamp) VALUES ('', 0);

-- name: raise_horizon
UPDATE commitpost.inbox_horizons SET stamp = 0 WHERE consumer IS NULL;

-- name: restate
UPDATE commitpost.inbox_parked SET state = '' WHERE consumer IS NULL;

-- name: unpark
DELETE FROM commitpost.inbox_parked WHERE consumer IS NULL;
