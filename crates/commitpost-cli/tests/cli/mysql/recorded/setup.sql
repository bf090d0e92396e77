SET NAMES utf8mb4, time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES';
CREATE TABLE kinds (
    id int PRIMARY KEY, flag boolean, i8 tinyint, u8 tinyint unsigned, i16 smallint,
    u16 smallint unsigned, i24 mediumint, u24 mediumint unsigned, u32 int unsigned, i64 bigint,
    u64 bigint unsigned, f float, d double, price decimal(10,2), whole decimal(30,0), b1 bit(1),
    b12 bit(12), b64 bit(64), c char(5), v varchar(20) CHARACTER SET latin1, t text, bin binary(4),
    vbin varbinary(8), lob blob, e enum('a','b c'), s set('x','y','z'), y year, day date, t0 time,
    t6 time(6), dt0 datetime, dt3 datetime(3), dt6 datetime(6), ts0 timestamp NULL,
    ts3 timestamp(3) NULL, pt point, geo geometry);
CREATE TABLE defaults (
    a int, b varchar(10), n int NOT NULL DEFAULT 7, word varchar(9) NOT NULL DEFAULT 'it''s',
    price decimal(5,2) NOT NULL DEFAULT 1.5, made timestamp NOT NULL DEFAULT CURRENT_TIMESTAMP,
    seen datetime NOT NULL DEFAULT '2020-01-02 03:04:05', day date NOT NULL, e enum('p','q') NOT NULL DEFAULT 'q',
    PRIMARY KEY (b, a));
CREATE TABLE outboxevent (
    id char(36) PRIMARY KEY, aggregatetype varchar(255) NOT NULL, aggregateid varchar(255) NOT NULL,
    type varchar(255) NOT NULL, payload text, price decimal(6,2), at datetime(3), zoned timestamp NULL,
    small tinyint);
INSERT INTO kinds VALUES (
    1, true, -128, 255, -32768, 65535, -5, 16777215, 4000000000, -9007199254740993,
    9223372036854775807, 1.5, -2.25e100, -12.34, 123456789012345678901234567890, 1, 258, 1, 'ab', 'é',
    '注文', 0x0102, 0x00ff, 'abc', 'b c', 'x,z', 2024, '1969-12-31', '-838:59:59', '12:00:00.000001',
    '2024-02-29 12:00:00', '1960-01-01 00:00:00.123', '9999-12-31 23:59:59.999999',
    '2024-02-29 12:00:00', '2024-02-29 12:00:00.120', ST_GeomFromText('POINT(1 2)'),
    ST_GeomFromText('LINESTRING(0 0,1 1)', 3857));
