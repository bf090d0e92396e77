INSERT INTO effects (policy, account, version, deletes, healthy)
VALUES ('{policy}', :subject, :aggregateversion, CASE WHEN :tombstone THEN 1 ELSE 0 END,
        (SELECT CASE WHEN count(*) = 0 THEN 1 END FROM poison WHERE account = :subject))
