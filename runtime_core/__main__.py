from runtime_core.cli import main

raise SystemExit(main())
