-- DDL commits as it goes here, so every statement can be run again after an interruption. Only
-- MySQL before 8.0.29 has no way to say that of a trigger.
-- Keys are VARBINARY: no collation common to MySQL and MariaDB tells 'a' from 'a '.

CREATE TABLE IF NOT EXISTS commitpost_migrations (
    version    INT PRIMARY KEY,
    applied_at DATETIME NOT NULL DEFAULT CURRENT_TIMESTAMP
) ENGINE = InnoDB;

-- The CloudEvents `source` of this database's events.
CREATE TABLE IF NOT EXISTS commitpost_identity (
    one    TINYINT PRIMARY KEY CHECK (one = 1),
    source VARCHAR(255) CHARACTER SET ascii NOT NULL
) ENGINE = InnoDB;
INSERT IGNORE INTO commitpost_identity VALUES (1, concat('urn:uuid:', uuid()));
