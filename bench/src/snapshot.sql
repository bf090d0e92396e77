CREATE TABLE customers (
    id bigint PRIMARY KEY, ref uuid NOT NULL, name text NOT NULL, email text NOT NULL,
    balance numeric(12, 2) NOT NULL, active boolean NOT NULL, created_at timestamptz NOT NULL, attrs jsonb
);
INSERT INTO customers
SELECT n, md5(n::text)::uuid, 'Customer ' || n, 'user' || n || '@example.com', n % 100000 / 100.0,
       n % 3 = 0, timestamptz '2024-01-01 00:00:00+00' + n * interval '1.001 s',
       jsonb_build_object('tier', n % 5, 'region', 'eu')
FROM generate_series(1, {rows}) n;
