CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY, name TEXT NOT NULL, owner TEXT NOT NULL,
    gateway TEXT NOT NULL, site TEXT NOT NULL, created REAL NOT NULL,
    UNIQUE (owner, site, name));
CREATE TABLE workspaces (path BLOB PRIMARY KEY, owner TEXT NOT NULL, since REAL NOT NULL);
INSERT INTO sandboxes VALUES ('0a1b2c3d', 'elsewhere', '1000', '4e5f6a7b', 'other-machine:/tmp/sandbox-kernel-1000/0123456789', 1700000000.0);
INSERT INTO workspaces VALUES (CAST('/home/example/project' AS BLOB), '1000', 1700000000.0);
PRAGMA user_version = 1;
