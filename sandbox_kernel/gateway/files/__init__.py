"""Operations on a guest's files, copies between the guest and the host, and the review of a workspace."""
