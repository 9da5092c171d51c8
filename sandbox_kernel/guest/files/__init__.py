"""The guest agent's file services: file operations, workspace sync and SFTP."""
