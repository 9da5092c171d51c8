CREATE TABLE sandboxes (
    id TEXT PRIMARY KEY, name TEXT NOT NULL, kernel TEXT, owner TEXT NOT NULL, agent TEXT,
    shared TEXT NOT NULL, folder BLOB NOT NULL, created REAL NOT NULL, ended REAL, ran INTEGER NOT NULL,
    cpu REAL NOT NULL, memory_hours REAL NOT NULL, sent INTEGER NOT NULL, received INTEGER NOT NULL,
    storage INTEGER NOT NULL);
CREATE INDEX sandboxes_by_end ON sandboxes (ended);
CREATE TABLE days (
    owner TEXT NOT NULL, day TEXT NOT NULL, cpu REAL NOT NULL, memory_hours REAL NOT NULL,
    egress INTEGER NOT NULL, PRIMARY KEY (owner, day));
CREATE TABLE events (
    id INTEGER PRIMARY KEY AUTOINCREMENT, sandbox TEXT NOT NULL, kind TEXT NOT NULL, owner TEXT NOT NULL,
    time REAL NOT NULL, actor TEXT, details TEXT NOT NULL);
CREATE INDEX events_by_sandbox ON events (sandbox, kind);
INSERT INTO sandboxes VALUES ('0a1b2c3d', 'box', NULL, '1000', 'helper', '["*"]',
    CAST('/home/example/project' AS BLOB), 1700000000.0, 1700000600.0, 1, 12.5, 0.25, 100, 2000, 4096);
INSERT INTO days VALUES ('1000', '2023-11-14', 12.5, 0.25, 2100);
INSERT INTO events VALUES (7, '0a1b2c3d', 'command-run', '1000', 1700000001.0, 'helper',
    '{"command": "ls", "state": "exited", "exit_code": 0}');
PRAGMA user_version = 1;
