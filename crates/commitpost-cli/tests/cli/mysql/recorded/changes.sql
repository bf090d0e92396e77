SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES';
INSERT INTO kinds (id) VALUES (2);
UPDATE kinds SET flag = false, f = 0.1, b12 = 0, s = '', ts3 = '2024-02-29 12:00:00' WHERE id = 1;
UPDATE kinds SET id = 3 WHERE id = 2;
INSERT INTO kinds (id, day, dt0, ts0, y) VALUES (4, '0000-00-00', '0000-00-00', '0000-00-00', 0);
DELETE FROM kinds WHERE id = 3;
INSERT INTO defaults (a, b, made, day) VALUES (1, 'k', '2024-01-01', '0000-00-00'), (2, 'k', '2024-01-01', '2024-01-01');
TRUNCATE defaults;
INSERT INTO outboxevent VALUES
    ('00000000-0000-4000-8000-000000000001', 'order', '42', 'Placed', '{"a": 1}', 1.5, '2024-01-01 00:00:00.5', '2024-01-01', 3),
    ('00000000-0000-4000-8000-000000000002', 'order', '42', 'Closed', NULL, NULL, NULL, NULL, NULL);
DELETE FROM outboxevent;
