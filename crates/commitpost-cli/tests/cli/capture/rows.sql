INSERT INTO t VALUES
(1, 9007199254740993, 1234567890123456789012345678901234567890.10, 0.1, 0.1::float8 + 0.2, true,
 E'tab\t line\n return\r back\\ "quote" \\N \b\f\013\001 é😀', 'a', '\x00ff5c',
 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '2024-02-29', '23:59:59.999999+05:45',
 '2024-02-29 12:00:00.000001', '2024-02-29 12:00:00+09', '-1 year 2 days -03:00:00.5',
 '{"n": 9007199254740993, "d": 1.10}', '{"b": 1,  "b": 1e400}', '{{{1,2},{NULL,4}}}',
 ARRAY['NULL', NULL, '', 'a,b', '{"\}', ' é '], ARRAY['[1]', 'null', NULL]::jsonb[],
 ARRAY[box '(1,1),(0,0)', box '(2,2),(1,1)'], ARRAY[timestamptz '2024-01-01 00:00Z', 'infinity'],
 'so "so"', '{sad,"so \"so\""}', 12.5, '{1,2}', '{9223372036854775807}',
 '[2024-01-01 00:00Z,)', ROW(1, 'a "b"'), '::1/64', B'101', ARRAY['\x22'::bytea]),
(2, -9223372036854775808, 'NaN', 'NaN', '-Infinity', false, '\N', '', '', NULL, '0044-03-15 BC',
 NULL, '-infinity', '0044-03-15 12:00Z BC', '0', 'null', E' {\n"a": 1} ', '[0:1]={1,2}', '{}', '{}',
 NULL, NULL, NULL, '{}', NULL, '{}', NULL, 'empty', ROW(NULL, ''), NULL, B'', NULL),
(3, NULL, 'Infinity', '-0', 1e300, NULL, '', NULL, NULL, NULL, 'infinity', NULL,
 '294276-12-31 23:59:59.999999', 'infinity', NULL, '"text"', 'true', NULL, NULL, NULL, NULL, NULL,
 NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO t (id) VALUES (4);
