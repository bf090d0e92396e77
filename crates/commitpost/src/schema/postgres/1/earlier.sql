-- Functions as earlier releases installed them.

CREATE FUNCTION commitpost.inbox_accept(
    consumer text, policy text, event json, max_release integer DEFAULT 100,
    start text DEFAULT 'beginning', schema_versions json DEFAULT NULL)
RETURNS SETOF json LANGUAGE plpgsql AS $body$
BEGIN
    IF (max_release >= 1 AND start IN ('beginning', 'first-seen')) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE =
            'commitpost: max_release must be at least 1, and start ''beginning'' or ''first-seen''';
    END IF;
    RETURN QUERY SELECT * FROM commitpost.inbox_judge(
        consumer, policy, event, NULL, max_release, start, schema_versions);
END
$body$;

CREATE FUNCTION commitpost.inbox_ready(
    consumer text, policy text, max_release integer DEFAULT 100, schema_versions json DEFAULT NULL)
RETURNS SETOF json LANGUAGE plpgsql SET enable_seqscan = off AS $body$
DECLARE
    head     bigint;
    given    json;
    returned integer;
BEGIN
    PERFORM commitpost.inbox_read(consumer, policy, '{}');
    IF (max_release >= 1) IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = 'commitpost: max_release must be at least 1';
    END IF;
    UPDATE commitpost.inbox_parked p SET state = 'ready'
    WHERE p.consumer = inbox_ready.consumer AND p.state = 'dead'
      AND p.needs <= coalesce((schema_versions->>p.event_type)::bigint, p.needs);
    FOR head, given IN
        SELECT oldest.id, oldest.event::json FROM (
            SELECT p.* FROM commitpost.inbox_parked p
            WHERE p.consumer = inbox_ready.consumer AND p.state = 'ready'
            ORDER BY p.id LIMIT max_release) oldest
        ORDER BY oldest.aggregate_type, oldest.aggregate_id, oldest.id
    LOOP
        RETURN QUERY SELECT * FROM commitpost.inbox_judge(
            consumer, policy, given, head, max_release, 'beginning', schema_versions);
        GET DIAGNOSTICS returned = ROW_COUNT;
        max_release := max_release - returned;
        EXIT WHEN max_release < 1;
    END LOOP;
END
$body$;
