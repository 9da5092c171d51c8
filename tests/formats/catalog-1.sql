BEGIN TRANSACTION;
CREATE TABLE loose (place TEXT PRIMARY KEY);
CREATE TABLE snapshots (
            id TEXT PRIMARY KEY, name TEXT, owner TEXT NOT NULL, folder BLOB NOT NULL, agent TEXT,
            added INTEGER NOT NULL, about TEXT NOT NULL, UNIQUE (owner, folder, name));
INSERT INTO "snapshots" VALUES('a28c57f9d113','sample','1000',X'2F686F6D652F6578616D706C652F70726F6A656374',NULL,16384,'{"layer":"c7d6de76d3e721e0d06ddf7423c1e6f1d5a0c97a89c9a8f3c154726f45fda8b2","workspace":"f9b80260857ea42908437591df6536f464b8ef6d17631d9e9373f70742d8e5f4","created":1700000000.0,"source":"box","size":11,"files":4,"image":"host","base_image":"host","python":"3.11.7","machine":"x86_64","packages":{"numpy":"2.0.0"},"variables":null,"unsaved":{},"locked":false}');
CREATE TABLE uses (
            thing TEXT NOT NULL, sandbox TEXT NOT NULL, name TEXT NOT NULL, purpose TEXT NOT NULL,
            writes INTEGER NOT NULL, PRIMARY KEY (sandbox, purpose, thing));
CREATE TABLE volumes (
            name TEXT NOT NULL, owner TEXT NOT NULL, place TEXT NOT NULL UNIQUE, capacity INTEGER,
            created REAL NOT NULL, kept_for BLOB, released REAL, PRIMARY KEY (owner, name));
INSERT INTO "volumes" VALUES('models','1000','cb7b349b4685',1073741824,1.79821256075715565688e+09,NULL,1700000000.0);
COMMIT;
PRAGMA user_version = 1;
