"""Questions, what an answer covers, and the approvers that come with execbroker."""
