CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY, name TEXT NOT NULL, owner TEXT NOT NULL,
    gateway TEXT NOT NULL, site TEXT NOT NULL, created REAL NOT NULL,
    UNIQUE (owner, site, name));
CREATE TABLE visits (
    path BLOB NOT NULL, inode TEXT NOT NULL, sandbox TEXT,
    began REAL NOT NULL, ended REAL, skew REAL NOT NULL);
CREATE INDEX visits_by_path ON visits (path);
CREATE INDEX visits_by_inode ON visits (inode);
CREATE UNIQUE INDEX visits_by_sandbox ON visits (sandbox, path);
CREATE TABLE protected (path BLOB PRIMARY KEY);
CREATE TABLE mounts (
    folder BLOB NOT NULL, source BLOB NOT NULL, target BLOB NOT NULL, mode TEXT NOT NULL,
    PRIMARY KEY (folder, target));
CREATE TABLE notebooks (path BLOB PRIMARY KEY, kernel TEXT NOT NULL, sandboxed INTEGER NOT NULL, recorded REAL NOT NULL);
CREATE TABLE grants (
    folder BLOB NOT NULL, profile TEXT NOT NULL, rule TEXT NOT NULL, PRIMARY KEY (folder, profile, rule));
CREATE TABLE restrictions (
    kernel TEXT PRIMARY KEY, locked INTEGER NOT NULL, revoked TEXT NOT NULL, changed REAL NOT NULL);
INSERT INTO sandboxes VALUES ('0a1b2c3d', 'elsewhere', '1000', '4e5f6a7b', 'other-machine:/tmp/sandbox-kernel-1000/0123456789', 1700000000.0);
INSERT INTO visits VALUES (CAST('/home/example/project' AS BLOB), '1:2', NULL, 1700000000.0, 1700000060.0, 0.0);
INSERT INTO protected VALUES (CAST('/home/example/project/.git' AS BLOB));
INSERT INTO mounts VALUES (CAST('/home/example/project' AS BLOB), CAST('/srv/data' AS BLOB), CAST('/data' AS BLOB), 'ro');
INSERT INTO notebooks VALUES (CAST('/home/example/project/n.ipynb' AS BLOB), 'sandboxed-python', 1, 1700000000.0);
INSERT INTO grants VALUES (CAST('/home/example/project' AS BLOB), 'default', 'a.test');
INSERT INTO restrictions VALUES ('kernel-of-old', 1, '["b.test"]', 1700000000.0);
PRAGMA user_version = 1;
