CREATE TABLE folders (path BLOB PRIMARY KEY, inode TEXT NOT NULL, born REAL NOT NULL);
CREATE INDEX folders_by_inode ON folders (inode);
INSERT INTO folders VALUES (CAST('/home/example/project' AS BLOB), '131', 1798900000.25);
PRAGMA user_version = 1;
