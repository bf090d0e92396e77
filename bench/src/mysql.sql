CREATE TABLE outboxevent (
  id            char(36) PRIMARY KEY,
  aggregatetype varchar(255) NOT NULL,
  aggregateid   varchar(255) NOT NULL,
  type          varchar(255) NOT NULL,
  payload       json
);

CREATE TABLE hundred (n int PRIMARY KEY);
INSERT INTO hundred WITH RECURSIVE c (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM c WHERE n < 99) SELECT n FROM c;

CREATE PROCEDURE fill_outboxevent(events int)
BEGIN
  DECLARE lowest int DEFAULT 0;
  WHILE lowest < events DO
    INSERT INTO outboxevent
    SELECT uuid(), 'order', (lowest + n) % 10000, 'OrderConfirmed',
           concat(rpad(concat('{"n": ', lowest + n, ', "status": "confirmed", "note": "'), 254, sha2(lowest + n, 256)), '"}')
    FROM hundred WHERE lowest + n < events ORDER BY n;
    SET lowest = lowest + 100;
  END WHILE;
END
