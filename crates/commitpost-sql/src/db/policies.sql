-- The tables in which row security could hide a row from this role, or keep it from changing one.
-- $1 is a table, or NULL for commitpost's bookkeeping. $2 has the commands, as pg_policy spells them.
-- The only policy that is known to hide nothing is `true`.
-- name: restricted
SELECT c.oid::regclass::text, quote_ident(current_user)
FROM pg_catalog.pg_class c
WHERE c.relrowsecurity
  AND coalesce(c.oid = to_regclass($1::text),
               $1::text IS NULL AND c.relnamespace = to_regnamespace('commitpost')
               AND c.relname NOT IN ('outbox', 'aggregates', 'scheduled'))
  AND ($1::text IS NOT NULL OR has_table_privilege(c.oid, 'SELECT')) AND row_security_active(c.oid)
  AND EXISTS (
      SELECT FROM unnest($2::text[]) command
      WHERE (SELECT coalesce(bool_or(p.polpermissive AND is_open) AND bool_and(p.polpermissive OR is_open), false)
             FROM pg_catalog.pg_policy p,
                  LATERAL (SELECT coalesce(pg_get_expr(p.polqual, p.polrelid), pg_get_expr(p.polwithcheck, p.polrelid)) = 'true'
                                  AND (command = 'a' OR p.polqual IS NOT NULL)
                                  AND (command IN ('r', 'd') OR coalesce(pg_get_expr(p.polwithcheck, p.polrelid), 'true') = 'true')
                           ) verdict (is_open)
             WHERE p.polrelid = c.oid AND p.polcmd::text IN (command, '*')
               AND EXISTS (SELECT FROM unnest(p.polroles) member
                           WHERE CASE member WHEN 0 THEN true ELSE pg_has_role(member, 'USAGE') END)) IS FALSE)
ORDER BY 1;

-- name: is_view
SELECT count(*) FROM pg_catalog.pg_class WHERE oid = to_regclass($1) AND relkind = 'v';
