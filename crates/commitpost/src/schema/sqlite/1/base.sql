CREATE TABLE commitpost_migrations (
    version    INTEGER PRIMARY KEY,
    applied_at TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);

-- The CloudEvents `source` of this database's events.
CREATE TABLE commitpost_identity (
    one    INTEGER PRIMARY KEY CHECK (one = 1),
    source TEXT NOT NULL
);
INSERT INTO commitpost_identity VALUES (1, 'urn:commitpost:' || lower(hex(randomblob(16))));
