@rem See cmake-as-node-gyp.ts.
@npx tsx "%~dp0cmake-as-node-gyp.ts"
