CREATE TABLE entries (
    sandbox TEXT NOT NULL, number INTEGER NOT NULL, name TEXT NOT NULL, kernel TEXT, folder BLOB NOT NULL,
    entry TEXT NOT NULL, UNIQUE (sandbox, number));
CREATE INDEX entries_by_folder ON entries (folder);
INSERT INTO entries VALUES ('0a1b2c3d', 0, 'box', NULL, CAST('/home/example/project' AS BLOB),
    '{"sandbox":"box","cell":3,"cell_id":null,"host":"a.test","port":443,"decision":"allowed","reason":"a.test",
      "count":1,"sent":100,"received":2000,"secrets":["KEY"],"first":1700000000.0,"last":1700000001.0}');
PRAGMA user_version = 1;
