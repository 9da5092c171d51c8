PRAGMA user_version = 1;
CREATE TABLE samples (
    gateway TEXT NOT NULL, name TEXT NOT NULL, label TEXT NOT NULL, value REAL NOT NULL,
    PRIMARY KEY (gateway, name, label));
INSERT INTO samples VALUES ('', 'starts', 'docker', 7), ('0123456789/01234567', 'sandboxes', 'running', 2);
