CREATE TABLE links (
    workspace BLOB NOT NULL, inode TEXT NOT NULL, name BLOB NOT NULL, text BLOB NOT NULL,
    PRIMARY KEY (workspace, inode, name));
CREATE INDEX links_by_inode ON links (inode, name);
INSERT INTO links VALUES (
    CAST('/home/example/project' AS BLOB), '2049:131', CAST('data' AS BLOB), CAST('/mnt/data' AS BLOB));
PRAGMA user_version = 1;
