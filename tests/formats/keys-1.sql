PRAGMA user_version = 1;
CREATE TABLE choices (
    folder BLOB NOT NULL, profile TEXT NOT NULL, name TEXT NOT NULL, scope TEXT,
    PRIMARY KEY (folder, profile, name));
CREATE TABLE files (folder BLOB NOT NULL, path BLOB NOT NULL, kind TEXT NOT NULL, PRIMARY KEY (folder, path));
INSERT INTO choices VALUES
    (CAST('/home/example/project' AS BLOB), 'default', 'MY_TOKEN', '{"hosts": ["api.example.org"], "query": true}'),
    (CAST('/home/example/project' AS BLOB), 'default', 'DB_PASSWORD', NULL);
INSERT INTO files VALUES (CAST('/home/example/project' AS BLOB), CAST('conf/.env' AS BLOB), 'dotenv');
