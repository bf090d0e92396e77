CREATE TYPE mood AS ENUM ('sad', 'so "so"');
CREATE TYPE pair AS (a int, b text);
CREATE DOMAIN price AS numeric(12, 2);
CREATE DOMAIN counts AS int[];
CREATE DOMAIN amount AS bigint;
CREATE TABLE t (
    id int PRIMARY KEY, big bigint, exact numeric, single real, double float8, flag boolean,
    words text, padded char(4), bytes bytea, uid uuid, day date, clock timetz, local timestamp,
    instant timestamptz, span interval, doc jsonb, raw json, grid int[], texts text[], docs jsonb[],
    boxes box[], instants timestamptz[], feeling mood, feelings mood[], cost price, tally counts,
    tallies amount[], during tstzrange, couple pair, address inet, bits varbit, blobs bytea[]
);
