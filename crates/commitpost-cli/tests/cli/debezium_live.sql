CREATE EXTENSION hstore;
CREATE TYPE size AS ENUM ('S', 'M', 'X L');
CREATE DOMAIN cents AS numeric(9,2);

CREATE TABLE parcel (
  region text, id serial, PRIMARY KEY (id, region),
  small smallint, big bigint DEFAULT 5 NOT NULL, price cents, exact numeric, cash money,
  weight real, volume float8, fragile bool, label varchar(12), code char(3), scan bytea,
  token uuid DEFAULT gen_random_uuid() NOT NULL, doc json, tree jsonb, extras hstore, place point,
  day date, clock time, clock2 time(2), zoned timetz, stamp timestamp, stamp0 timestamp(0),
  instant timestamptz, instant3 timestamptz(3), lasted interval,
  counts bigint[], words text[], prices numeric(5,1)[], docs jsonb[], days date[],
  fit size, host inet, span int8range, flag bit(1), mask bit(12), note text
);
ALTER TABLE parcel ALTER note SET STORAGE EXTERNAL;

CREATE TABLE "Audit-Line" (id int PRIMARY KEY, body text);
ALTER TABLE "Audit-Line" REPLICA IDENTITY FULL;

CREATE PROCEDURE add_parcels(region text) LANGUAGE sql AS $$
  INSERT INTO parcel VALUES
    (region, DEFAULT, 7, 9007199254740993, 327.68, 123456789012345678901234567890.001, 1024.5,
     0.1, 6.02e23, true, E'a"\\\n📦', 'x', '\xfbff00', DEFAULT, E'{"k":\n [1.0]}', '"s"',
     'a=>"b \"c\""', '(-1.5,3)', '2031-07-04', '08:09:10.000011', '21:00:00.25', '01:02:03.5-09:30',
     '2031-07-04 08:09:10.000011', '1955-11-05 06:00', '2031-07-04 08:09:10.5+05:45',
     '1965-01-01 00:00:00.12Z', '3 years 11 mons 40 days 30:00:01.25',
     '{-1,NULL}', '{"", "{x}", "NULL"}', '{-12.8,12.8}', '{"{\"a\": 1}","[2]"}', '{1900-03-01}',
     'X L', '10.0.0.1/8', '[3,9)', B'0', B'100000000011', 'short'),
    (region, DEFAULT, -1, DEFAULT, -1.29, -0.000, -7, '-Infinity', 'NaN', false, '', NULL, '', DEFAULT,
     'null', '{}', '', NULL, '1582-10-15', '00:00', NULL, NULL, '1969-12-31 23:59:59.5', NULL,
     '-infinity', NULL, '-2 mons -00:00:00.5', '{}', NULL, NULL, NULL, NULL,
     NULL, NULL, 'empty', B'1', B'000000000000', repeat('long', 3000));
$$;

CREATE TABLE outbox (
  uid uuid PRIMARY KEY DEFAULT gen_random_uuid(), stream text NOT NULL, owner bigint NOT NULL,
  payload jsonb, raw bytea, kind varchar(20), amount numeric(8,3), at timestamptz, shard int
);
