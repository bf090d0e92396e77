CREATE SCHEMA IF NOT EXISTS commitpost;

CREATE TABLE commitpost.migrations (
    version    integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- The CloudEvents `source` of this database's events.
CREATE TABLE commitpost.identity (
    one    boolean PRIMARY KEY DEFAULT true CHECK (one),
    source text NOT NULL
);
INSERT INTO commitpost.identity (source) VALUES ('urn:uuid:' || gen_random_uuid());
