-- Keeps a writer busy inside its transaction, for far longer than it takes to kill it there.
CREATE TRIGGER trap AFTER {change} BEGIN
  SELECT count(*) FROM (
    WITH RECURSIVE spin (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM spin WHERE n < 500000000)
    SELECT n FROM spin
  );
END;
